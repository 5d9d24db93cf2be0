"""surestep inside other trainers, and in place of other libraries. Import the one that you need."""
