"""PyTorch on the emulated chip. Importing anything here imports torch."""
