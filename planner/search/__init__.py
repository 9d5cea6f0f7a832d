"""Find cheap plans. `reshard.plan_reshard` is the way in."""
