"""Applies S²-Guidance inside a diffusers pipeline's unmodified denoising loop.

A step passes through these modules in order:

    subclass           `pipe(...)` enters the compiled subclass, which creates the runner and the interceptor
    call               holds the model locks, and joins the calls that are nested in one another
    interceptor        patches the transformers and `scheduler.step`, and forwards their calls
    loop_controller    decides where each loop and each evaluation begins and ends
    evaluation         runs a transformer call through the `GuidanceSession`, and adds the correction
    tape               records the loop's arithmetic on the predictions
    untraced_branches  finds on the tape an uncond that no intercepted call has returned
    branch_detection   identifies the conditional branch from the tape, when the loop updates its latents
"""
