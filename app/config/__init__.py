"""The typed config, and the checks that refuse a bad config before torch is imported."""
