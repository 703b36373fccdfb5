"""On-policy distillation: the student samples, and a teacher scores its tokens. See docs/distillation.md."""
