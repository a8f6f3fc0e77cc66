"""What a run is given, read and checked before anything is loaded or paid for."""
