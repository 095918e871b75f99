"""The built-in few-shot methods, with one module per approach."""
