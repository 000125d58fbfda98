"""What several formats share: sizes of pictures, frames of videos and packed sequences."""
