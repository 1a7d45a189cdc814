"""Building the user's data from the config, and serving it through the loaders in `app.core`."""
