"""What PyTorch's two formats share: its names for calls, and the steps from its calls to a `Recording`."""
