"""The filters beyond top-k, top-p and min-p, composed once from primitives for both backends."""
