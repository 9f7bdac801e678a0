"""The bundled Fashion-MNIST model."""
