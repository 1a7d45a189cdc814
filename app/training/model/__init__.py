"""The user's model and task, built from the config and set up on a rank."""
