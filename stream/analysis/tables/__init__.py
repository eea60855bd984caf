"""The tables of answers: how they are declared, summed from activities and shown."""
