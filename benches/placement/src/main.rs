//! Prints the placement of the CPUs at this moment: near, far or mixed.

fn main() {
    println!("{}", tidegate_placement::Placement::probe());
}
