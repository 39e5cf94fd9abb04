"""Hydra's config files. A package, so that a wheel ships them."""
