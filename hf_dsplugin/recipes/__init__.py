"""How to run a model on some hardware, written down: launch files and model cards."""
