"""What the two ResNet-50 trainers share: flags, data, model, recipe and reporting."""
