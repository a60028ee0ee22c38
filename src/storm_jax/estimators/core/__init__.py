"""What all estimators share: their interface, their input and the loop over genes."""
