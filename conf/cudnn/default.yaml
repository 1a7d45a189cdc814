name: default # torch's own settings
