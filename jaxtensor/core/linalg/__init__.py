"""Scale-safe linear algebra and tensor contractions."""
