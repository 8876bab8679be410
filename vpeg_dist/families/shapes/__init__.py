"""Energy-based models of 3-D shapes: Generative PointNet (`gpointnet`) and `ebif`."""
