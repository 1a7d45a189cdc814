"""The observers of training: logs, the progress bar, speed, memory and callbacks."""
