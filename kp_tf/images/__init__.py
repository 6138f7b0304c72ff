"""Image decoding, cropping, hashing and grids."""
