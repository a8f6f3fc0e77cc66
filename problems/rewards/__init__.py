"""What a reply is paid for, as reward functions and gates for the trainer."""
