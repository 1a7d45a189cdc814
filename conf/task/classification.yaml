_target_: app.tasks.classification.Classification # cross-entropy on (inputs, labels)
label_smoothing: 0.0 # the share of each target that is spread over all classes
