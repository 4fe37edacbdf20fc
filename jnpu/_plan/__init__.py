"""The planner: pure Python from (op, shapes, dtypes, device) to engine, dtypes and orders."""
