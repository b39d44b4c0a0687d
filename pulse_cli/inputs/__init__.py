"""From what a user names as a checkpoint to the checkpoint that pulse works on."""
