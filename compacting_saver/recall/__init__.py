"""Finding earlier messages again: search, the recall tool and automatic recall."""
