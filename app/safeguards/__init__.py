"""The checks that stop or warn a run whose state a resume or other ranks would not repeat."""
