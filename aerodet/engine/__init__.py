"""Training, the model file and prediction: one way through for every interface."""
