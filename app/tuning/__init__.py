"""Measures steps on throwaway models, for `auto` settings, mode=tune and mode=profile."""
