"""Methods turn a model and training data into edits. Each is a package, named as in recipes, with a function `fit`."""
