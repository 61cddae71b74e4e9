//! Routes between memory spaces, and their cost.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Add;

use petgraph::Direction;
use petgraph::algo::dijkstra;
use petgraph::graph::DiGraph;
use petgraph::visit::EdgeRef;
use serde::Serialize;

use crate::blocks::Blocks;
use crate::error::Result;
use crate::units::duration;
use crate::{Bandwidth, Bytes, Cost, Crossing, Link, Machine, MachineError, Picoseconds, Space};

/// The space that stands for the other devices of a node.
const PEER: &str = "PEER_HBM";

/// One declared transfer on a route.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Hop {
    /// The space that it leaves.
    pub from: String,
    /// The space that it enters.
    pub to: String,
    /// Its time, if it has a price.
    pub picoseconds: Option<Picoseconds>,
    /// Why it has none.
    pub unpriced: Option<String>,
}

/// The path of a transfer. From a space to itself it has no hops, and is free.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Route {
    /// Where they start.
    pub from: String,
    /// Where they end.
    pub to: String,
    /// How many there are.
    pub bytes: Bytes,
    /// The transfers, in order.
    pub hops: Vec<Hop>,
    /// The time of all hops; `None` if one has no price.
    pub picoseconds: Option<Picoseconds>,
    /// The figures in that time that nobody has measured.
    pub unverified: Vec<String>,
}

/// The spaces whose bandwidths price a link that has no rate of its own.
fn crossed_spaces<'a>(blocks: &'a Blocks, from: &str, to: &str) -> Option<Vec<&'a Space>> {
    let ancestor = blocks.ancestors(from).find(|space| blocks.ancestors(to).any(|other| other.name == space.name))?;
    let below = |end| blocks.ancestors(end).take_while(|space| space.name != ancestor.name);
    let is_end = ancestor.name == from || ancestor.name == to;
    Some(below(from).chain(below(to)).chain(is_end.then_some(ancestor)).collect())
}

/// The picoseconds of a transfer by the bandwidths of the spaces that it crosses, or why those give no time.
pub(crate) fn containment_time(blocks: &Blocks, from: &str, to: &str, bytes: u64) -> Result<u128, String> {
    let spaces = crossed_spaces(blocks, from, to).ok_or_else(|| format!("no space contains both {from} and {to}"))?;
    let most_replicas = spaces.iter().filter_map(|space| space.replicas).max().unwrap_or(1);
    let term = |space: &&Space| {
        let share = |whole: Bytes| match if space.replicas.is_some() { whole.0 } else { whole.0 / most_replicas } {
            0 => Err(format!("the bandwidth of {} is less than a byte for each replica", space.name)),
            share => Ok(share),
        };
        match (space.bandwidth, space.clock) {
            (None, _) => Err(format!("{} has no bandwidth", space.name)),
            (Some(Bandwidth::PerSecond(rate)), _) => Ok(duration(bytes, share(rate)?)),
            (Some(Bandwidth::PerCycle(_)), None) => Err(format!("{} has no clock", space.name)),
            (Some(Bandwidth::PerCycle(width)), Some(clock)) => Ok(duration(bytes.div_ceil(share(width)?), clock)),
        }
    };
    let terms = spaces.iter().map(term).collect::<Result<Vec<_>, _>>()?.into_iter();
    let is_streamed = blocks.find(to).is_some_and(|space| space.crossing == Crossing::Streamed);
    Ok(if is_streamed { terms.max().unwrap_or(0) } else { terms.sum() })
}

fn price(blocks: &Blocks, link: &Link, bytes: u64) -> Result<u128, String> {
    match link.cost {
        Cost::Rate(rate) => Ok(duration(bytes, rate.0)),
        Cost::Shared => Ok(0),
        Cost::Weight(_) => Err("it has only a weight".into()),
        Cost::Containment => containment_time(blocks, &link.from, &link.to, bytes),
    }
}

/// A path's total length, and then its number of hops, which breaks ties.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
struct Distance(u128, usize);

impl Add for Distance {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1)
    }
}

/// The shortest path over the links that have a length. Of equal paths, the one whose last link is declared first wins.
fn shortest_path<'a>(
    blocks: &'a Blocks,
    [from, to]: [&str; 2],
    length: impl Fn(&Link) -> Option<u128>,
) -> Option<Vec<&'a Link>> {
    let mut graph = DiGraph::<(), (&Link, Distance)>::new();
    let nodes: BTreeMap<_, _> = blocks.all_spaces().map(|space| (&*space.name, graph.add_node(()))).collect();
    let edge = |link: &'a Link| Some((nodes[&*link.from], nodes[&*link.to], (link, Distance(length(link)?, 1))));
    graph.extend_with_edges(blocks.links().filter_map(edge));
    let distances = dijkstra(&graph, nodes[from], None, |edge| edge.weight().1);
    let (mut node, mut path) = (nodes[to], Vec::new());
    while node != nodes[from] {
        let total = *distances.get(&node)?;
        let on_path = graph
            .edges_directed(node, Direction::Incoming)
            .filter(|edge| distances.get(&edge.source()).is_some_and(|&before| before + edge.weight().1 == total));
        let edge = on_path.min_by_key(|edge| edge.id())?;
        path.push(edge.weight().0);
        node = edge.source();
    }
    path.reverse();
    Some(path)
}

impl Machine {
    /// The cheapest route over links that have a price. If there is none, the route of least weight over all links,
    /// where a link without a weight weighs 1. It is an error if the files declare no route at all.
    pub fn route(&self, from: &str, to: &str, bytes: Bytes) -> Result<Route> {
        let (blocks, from, to) = (&*self.blocks, &self.space(from)?.name, &self.space(to)?.name);
        let weight = |link: &Link| Some(if let Cost::Weight(weight) = link.cost { weight.into() } else { 1 });
        let priced = shortest_path(blocks, [from, to], |link| price(blocks, link, bytes.0).ok());
        let path = priced.or_else(|| shortest_path(blocks, [from, to], weight)).ok_or_else(|| {
            let problem = format!("{} declares no route from {from} to {to}", self.name);
            MachineError::new(problem, format_args!("add `transfer Memory::{from} -> Memory::{to}` to a topology"))
        })?;

        let prices: Vec<_> = path.iter().map(|link| price(blocks, link, bytes.0)).collect();
        if prices.iter().flatten().sum::<u128>() > u64::MAX.into() {
            let problem = format!("moving {bytes} from {from} to {to} takes over {} picoseconds", u64::MAX);
            return Err(MachineError::new(problem, "check the size and the rates"));
        }
        let hop = |(link, price): (&&Link, Result<u128, String>)| Hop {
            from: link.from.clone(),
            to: link.to.clone(),
            picoseconds: price.as_ref().ok().map(|&time| Picoseconds(time as u64)),
            unpriced: price.err(),
        };
        let hops: Vec<_> = path.iter().zip(prices).map(hop).collect();
        let picoseconds: Option<_> = hops.iter().map(|hop| hop.picoseconds).sum();
        let used: Vec<_> =
            path.iter().filter(|_| picoseconds.is_some()).flat_map(|link| self.link_figures(link)).collect();
        let unverified = self.unverified(used.iter().map(String::as_str));
        Ok(Route { from: from.clone(), to: to.clone(), bytes, hops, picoseconds, unverified })
    }

    /// The names of the figures in a link's price.
    fn link_figures(&self, link: &Link) -> Vec<String> {
        if link.cost != Cost::Containment {
            return vec![format!("{} -> {}", link.from, link.to)];
        }
        let spaces = crossed_spaces(&self.blocks, &link.from, &link.to).into_iter().flatten();
        spaces
            .flat_map(|space| ["bandwidth", "clock", "replicas"].map(|field| format!("{}.{field}", space.name)))
            .collect()
    }

    /// The devices of the node: this one, and one for each replica of `PEER_HBM`. Where that space has no `replicas`, it
    /// stands for as many devices as its capacity is times the main space's.
    pub fn peers(&self) -> u64 {
        let pooled = |peer: &Space| Some((peer.capacity?.0 / self.main().capacity?.0).max(1));
        self.blocks.find(PEER).map_or(0, |peer| peer.replicas.or_else(|| pooled(peer)).unwrap_or(1)).saturating_add(1)
    }

    /// The route from the main space to `PEER_HBM`, which stands for the other devices of the node.
    pub fn route_to_peer(&self, bytes: Bytes) -> Result<Route> {
        if self.blocks.find(PEER).is_none() {
            let remedy = format!("declare the others as `Memory {PEER}`, or use a node such as h100-x8");
            return Err(MachineError::new(format_args!("{} has one device", self.name), remedy));
        }
        self.route(&self.blocks.main, PEER, bytes)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} along {}", self.bytes.rounded(), self.from)?;
        self.hops.iter().try_for_each(|hop| write!(f, " -> {}", hop.to))?;
        match (self.picoseconds, self.hops.iter().find(|hop| hop.unpriced.is_some())) {
            (Some(time), _) => write!(f, " in {time}"),
            (_, Some(Hop { from, to, unpriced: Some(why), .. })) => {
                write!(f, ", with no price for {from} -> {to}: {why}")
            }
            _ => Ok(()),
        }
    }
}
