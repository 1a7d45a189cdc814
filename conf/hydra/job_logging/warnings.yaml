version: 1 # of logging.config.dictConfig
disable_existing_loggers: false # libraries keep their loggers
root: # as in a plain script
  level: WARNING # Hydra's default would print every library's INFO lines
