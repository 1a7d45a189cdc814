"""The loop and its parts. Nothing here asks which strategy it runs on."""
