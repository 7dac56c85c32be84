"""What runs inside the measured processes. A worker is a module whose `run` yields figures as it gets them."""
