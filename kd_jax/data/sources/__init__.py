"""One reader per storage layout, and the detection step that chooses among them."""
