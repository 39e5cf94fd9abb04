# Remove a line's # and save, and that value replaces the setting from the next update.
# Any schedule is still a factor on it.
# learning_rate: 0.0003
# entropy_coef: 0
# clip_param: 0.2
