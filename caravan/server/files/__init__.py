"""A request's images and sounds, from where it has them to their layouts. None is decoded here."""
