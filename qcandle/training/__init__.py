"""Teaching a model. Start at `trainer`: a `Trainer` takes one step at a time, and a `Run` takes all of a data set's."""
