# One of your own has the `_target_` of any of Lightning's loggers, and that logger's arguments.
{}
