"""Views of a batch's pictures and video frames, for a geometry encoder beside the model's own."""
