"""Workers that step at their own pace, and the learner's side that gathers their unrolls."""
