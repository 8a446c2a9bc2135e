"""The bundled studies, and the sizes at which a collection can fill them."""
