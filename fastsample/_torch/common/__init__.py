"""The building blocks that the operations of the torch backend share."""
