"""Timing throwaway steps, for `auto` sizes, mode=tune and mode=profile."""
