"""How results are evaluated and rendered."""
