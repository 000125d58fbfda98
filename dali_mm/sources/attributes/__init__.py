"""Sources for image datasets that are labelled with attributes."""
