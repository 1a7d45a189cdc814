# One of your own has a name for each callback, and under it a `_target_`.
{}
