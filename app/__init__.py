"""samerun: change how it runs, never what it learns."""
