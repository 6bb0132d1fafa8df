"""The primitives as operators, and the choice of the backend that runs them."""
