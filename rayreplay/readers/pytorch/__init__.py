"""What the Flight Recorder and Kineto readers share: PyTorch's names, and lining up the ranks' files."""
