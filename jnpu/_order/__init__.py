"""Orders of addition, the form that they are lowered to, and the executors that run a form."""
