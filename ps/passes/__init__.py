"""A forward pass, in training and in scoring: columns, inputs, output, loss, metrics."""
