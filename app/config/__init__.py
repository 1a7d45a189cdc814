"""The typed config, and all that can be refused before torch is imported."""
